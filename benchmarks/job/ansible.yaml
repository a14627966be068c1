# The job in Ansible. Its settings are given with --extra-vars.
- hosts: all
  become: true
  gather_facts: false
  tasks:
    - name: Make the account
      ansible.builtin.user: {name: "{{ service }}", system: true, create_home: false}
    - name: Make the folders
      ansible.builtin.file:
        {path: "/opt/{{ service }}/{{ item }}", state: directory, owner: "{{ service }}", mode: "755"}
      loop: [etc, work]
    - name: Write the files
      ansible.builtin.template:
        {src: "{{ item }}.j2", dest: "/opt/{{ service }}/etc/{{ item }}", mode: "755"}
      loop: [launch.sh, engine.env, engine.json]
      register: files
    - name: Write the unit
      ansible.builtin.template:
        {src: unit.service.j2, dest: "/etc/systemd/system/{{ service }}.service", mode: "644"}
      register: unit
    - name: Start it, or restart it after a change
      ansible.builtin.systemd_service:
        name: "{{ service }}"
        enabled: true
        daemon_reload: "{{ unit.changed }}"
        state: "{{ 'restarted' if files.changed or unit.changed else 'started' }}"
    - name: Wait until it is healthy
      ansible.builtin.shell: "{{ health_wait }}"
      changed_when: false
    - name: Fetch a file
      ansible.builtin.fetch: {src: "/opt/{{ service }}/work/starts.log", dest: "{{ fetched }}"}
      become: false
