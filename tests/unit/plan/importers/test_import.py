"""`inferfleet import`, from a file to the launch that its fleet file renders."""

import json
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inferfleet.errors import Failure
from inferfleet.probe.layout import Layout
from tests.support.commands import invoke
from tests.support.controller import PROJECT
from tests.support.importing import import_text
from tests.support.rendering import CPU, NVIDIA, flags_of

SCRIPTS = PROJECT / "tests/unit/plan/importers/scripts"
REFERENCES = json.loads((PROJECT / "tests/unit/engines/launches.json").read_text())
PLAIN = "export A=1\nvllm serve org/model \\\n  --max-model-len 8192 \\\n  -tp 2\n"


@pytest.fixture
def imports(tmp_path):
    return partial(import_text, tmp_path)


@pytest.mark.parametrize(
    ("name", "script", "values", "service"),
    [
        ("fastdeploy-gaudi-21b", "fastdeploy.sh", {}, 0),
        ("tgi-gaudi-offline-bf16-128", "tgi.sh", {"1": "Offline"}, 0),
        ("tgi-gaudi-offline-fp8-1024", "tgi.sh", {"1": "Offline", "PRECISION": "fp8"}, 0),
        ("tgi-gaudi-server-bf16-128", "tgi.sh", {"SCENARIO": "Server"}, 0),
        ("tgi-gaudi-server-fp8-768", "tgi.sh", {"SCENARIO": "Server", "PRECISION": "fp8"}, 0),
        ("vllm-defaults", "docker.sh", {}, 0),
        ("vllm-every-switch", "two-servers.sh", {}, 0),
        ("vllm-embeddings", "two-servers.sh", {}, 1),
    ],
)
def test_a_script_gives_its_reference_launch(imports, name, script, values, service):
    (case,) = (one for one in REFERENCES if one["name"] == name)
    version = case["fleet"]["services"]["llm"].get("runtime", {}).get("version")

    launch = imports((SCRIPTS / script).read_text(), values, version=version).launches[service]

    argv = ["--model", *launch.argv[2:]] if name.startswith("vllm") else launch.argv
    ours, theirs = flags_of(argv) | launch.env, flags_of(case["argv"]) | case["env"]
    assert {key: ours.get(key) for key in theirs} == theirs


def test_the_result_is_short_and_in_our_own_keys(imports):
    script = """
        source /opt/venv/bin/activate
        CUDA_VISIBLE_DEVICES=2,3 nohup numactl -N 1 vllm serve --trust-remote-code org/model \\
            --revision v2 --tensor-parallel 2 --port=9000 --served_model_name chat -O3 \\
            --no-enable-prefix-caching --limit-mm-per-prompt '{"image": 2}' > log 2>&1 &
    """

    assert imports(script, hosts=["a1", "a2", "a3"]).text.splitlines() == [
        "version: 1",
        "groups:",
        "  pool:",
        "    hosts: ['a[1-3]']",
        "    accelerator: nvidia",
        "services:",
        "  llm:",
        "    group: pool",
        "    engine: vllm",
        "    runtime: {path: /opt/venv}",
        "    model: org/model@v2",
        "    served_name: chat",
        "    port: 9000",
        "    bind: 0.0.0.0",
        "    tensor_parallel: 2",
        "    cards: [2, 3]",
        "    wrapper: [numactl, -N, '1']",
        "    defaults: false",
        "    args:",
        "      trust-remote-code: true",
        "      -O3: true",
        "      enable-prefix-caching: false",
        "      limit-mm-per-prompt: {image: 2}",
    ]


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("export", "$ export").replace("vllm", "$ vllm").replace("  -", "> -"),
        f"Start it so, and don't wait:\n\n```bash\n{PLAIN}```\nThat's all.",
        f"```\n{PLAIN.strip()} ```\nThat's all.",
        PLAIN.replace(" \\", "\xa0\\  "),
        "[Unit]\nDescription=It's ours\n[Service]\nEnvironment=A=1\n"
        "ExecStart=vllm serve org/model \\\n# why\n  --max-model-len 8192 -tp 2\n",
    ],
)
def test_the_form_of_the_file_changes_nothing(imports, saved):
    assert imports(saved).services == imports(PLAIN).services


def test_nothing_is_run_and_all_that_is_left_out_is_named(imports, tmp_path):
    (kept := tmp_path / "kept").write_text(f"touch {tmp_path}/ran")
    script = f"rm -rf {kept}\nsource {kept}\nX=$(sh {kept})\neval 'sh {kept}'\n{PLAIN}  --seed 1\n"

    notes = imports(script + f"echo > {kept}").notes

    assert (kept.read_text(), (tmp_path / "ran").exists()) == (f"touch {tmp_path}/ran", False)
    assert "launch:1: rm is not carried over." in notes
    assert "launch:2: the file that it reads is not read." in notes
    assert "launch:4: sh is not carried over." in notes
    assert "launch:9: --seed is left out, as the line above does not end in a backslash." in notes


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("vllm serve $M --port $P", "launch:1: port depends on $P. Add --set P=VALUE."),
        ("vllm serve a/b --seed $(date +%s)", "args.seed depends on a command's output"),
        ("vllm serve a/b --enforce-eager $MORE", "Add --set MORE=VALUE."),
        ("vllm serve ./b", "model depends on $PWD"),
        (
            "case $S in\n a) vllm serve a/b;;\nesac",
            "launch:2: whether this server starts depends on",
        ),
        ("$PYTHON -m sglang.launch_server --model a/b", "Add --set PYTHON=VALUE."),
        ("tmux new -d 'vllm serve a/b'", "a server that tmux starts is not followed"),
        ("vllm serve a/b \u2013-port 1", "launch:1: there is a typographic dash"),
        ("vllm serve a/b --api-key -key", "--api-key has no value"),
        ("for i in $(cards); do vllm serve a/b --port $i; done", "a command's output"),
        ("vllm serve --port 1", "this names no model"),
        ("echo vllm serve a/b", "nothing here starts vLLM"),
        ("services:\n  a: [b]", "launch:2: services.a: this is not a valid service."),
        ("#" * 300_000, "256 KiB at most"),
    ],
    ids=lambda text: text[:30],
)
def test_nothing_is_guessed(imports, script, message):
    with pytest.raises(Failure) as caught:
        imports(script)

    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("script", "keys"),
    [
        ("vllm serve a/b --api-key sesame --hf-token sesame", {"api_key": {"env": "LLM_KEY"}}),
        ('vllm serve a/b --api-key "$MINE" # sesame', {"api_key": {"env": "MINE"}}),
        ("K=sesame; VLLM_API_KEY=$K vllm serve a/b", {"api_key": {"env": "LLM_KEY"}}),
        ("P=http://me:sesame@proxy llama-server -m /m.gguf", {"env": {"P": {"env": "P"}}}),
        ("docker run -e A_KEY=sesame vllm/vllm-openai a/b", {"env": {"A_KEY": {"env": "A_KEY"}}}),
        ("nice env HF_TOKEN=sesame vllm serve a/b", {"wrapper": ["nice"]}),
        ("MY_TOKEN=sesame; A=$MY_TOKEN vllm serve a/b", {"env": {"A": {"env": "A"}}}),
        ("H='Bearer sesame' REDIS_PWD=sesame HF_TOKEN_READ=sesame vllm serve a/b\nsesame", {}),
        ("""vllm serve a/b --model-loader-extra-config '{"s3_access_key": "sesame"}'""", {}),
        ("sglang serve a/b --admin-api-key sesame\n --api-key=sesame\nlogin sesame", {}),
    ],
)
def test_a_secret_is_never_printed(tmp_path, script, keys):
    (tmp_path / "launch.sh").write_text(script)

    done = invoke("import", tmp_path / "launch.sh")

    assert (done.status, "sesame" in done.output) == (0, False)
    assert keys.items() <= import_text(tmp_path, script).service.items()


def test_a_container_keeps_its_port_its_name_for_the_model_and_its_volumes(imports):
    compose = """
services:
  chat:
    image: vllm/vllm-openai:v0.30.0
    command: /models/m --tensor-parallel-size ${TP:-2}
    ports: ["127.0.0.1:9000:8000"]
    volumes: [/srv/models:/models:ro, /srv/cache:/cache]
    environment: {NOTE: $$5}
    privileged: true
    deploy: {resources: {reservations: {devices: [{device_ids: ["4", "5"]}]}}}
  proxy: {image: nginx}
""".lstrip()
    line = """sudo docker run -dit --privileged -p127.0.0.1:9000:8000 --gpus '"device=4,5"' \\
        --mount type=bind,src=/srv/models,dst=/models,ro -v /srv/cache:/cache -e 'NOTE=$5' \\
        --entrypoint bash vllm/vllm-openai:v0.30.0 -c 'exec vllm serve /models/m -tp 2'"""

    found = imports(compose)

    assert found.service == imports(line).service
    assert found.service == {
        **{"group": "pool", "engine": "vllm", "model": "/srv/models/m", "served_name": "/models/m"},
        "runtime": {"image": "vllm/vllm-openai:v0.30.0", "volumes": ["/srv/cache:/cache"]},
        **{"port": 9000, "tensor_parallel": 2, "cards": [4, 5], "defaults": False},
        "env": {"NOTE": "$5"},
    }
    assert "launch:2: the container's --privileged is not carried over." in found.notes
    assert "launch:10: the image nginx is not carried over." in found.notes


@pytest.mark.parametrize(
    ("script", "keys"),
    [
        (
            "for i in 0 1 2; do CUDA_VISIBLE_DEVICES=$i vllm serve a/b --port $((80 + i))00 & done",
            {"cards": [0], "port": 8000},
        ),
        (
            "for i in 0 1 2; do CUDA_VISIBLE_DEVICES=$i vllm serve a/b --port 800$i & done",
            {"cards": [0, 1, 2], "replicas": 3, "port": 8000},
        ),
        (
            "python3 -m sglang.launch_server --model a/b --tp 16 --nnodes 2 --node-rank $RANK",
            {"hosts_per_replica": 2, "tensor_parallel": 16, "port": 30000},
        ),
        (
            "docker run -p 127.0.0.1:90-91:8000-8001 --gpus device=2,3 -e CUDA_VISIBLE_DEVICES=1 "
            "vllm/vllm-openai a/b",
            {"cards": [3], "port": 90, "bind": None},
        ),
        ("podman run --device nvidia.com/gpu=3 vllm/vllm-openai a/b", {"cards": [3], "bind": None}),
        (
            "services:\n  side: {build: .}\n  a:\n    image: vllm/vllm-openai\n"
            "    network_mode: host\n"
            "    command: a/b ${MORE:-} ${EAGER:+--enforce-eager} --seed ${A:-${B:-1}}",
            {"args": {"seed": 1}, "bind": "0.0.0.0"},
        ),
        (
            "[Service]\nExecStart=vllm serve a/b\nExecStart=\nExecStart=vllm serve a/c",
            {"model": "a/c"},
        ),
        ("cd /srv; vllm serve a/b --lora-modules a=./a", {"args": {"lora-modules": "a=/srv/a"}}),
        ("SSL_KEY=/k; MAX_TOKEN=9; vllm serve a/b --seed $MAX_TOKEN", {"args": {"seed": 9}}),
        ("vllm serve a/b --swap-space 8", {"args": {"swap-space": 8}}),
        ("vllm serve a/b --of-a-plug-in", {"allow_unknown_flags": True}),
        (
            "cd /srv; /opt/ll/bin/llama-server -m m.gguf -c 4096 -ngl 0 --rerank",
            {"model": "/srv/m.gguf", "task": "rerank", "args": {"ctx-size": 4096, "-ngl": 0}},
        ),
        ("llama-server -hf a/b-GGUF:Q4_K_M", {"model": "a/b-GGUF", "quantization": "Q4_K_M"}),
        ("MODEL_ID=a/b NUM_SHARD=2 text-generation-launcher", {"tensor_parallel": 2, "port": 3000}),
        (
            "python3 -m mine --model /m --port=81",
            {"command": ["python3", "-m", "mine", "--model", "{model}", "--port", "{port}"]},
        ),
    ],
)
def test_other_launches(imports, script, keys):
    service = imports(script).service

    assert {key: service.get(key) for key in keys} == keys


@pytest.mark.parametrize(
    ("script", "values", "note"),
    [
        ("vllm serve a/b ${API_KEY:+--api-key $API_KEY}", {}, "$API_KEY is taken to be unset"),
        ("vllm serve a/b", {"PROT": "1"}, "--set PROT is not used"),
        ("export A=1; sudo vllm serve a/b", {}, "sudo hides the variables"),
    ],
)
def test_a_doubt_gets_a_note(imports, script, values, note):
    assert note in imports(script, values).notes


def test_of_two_servers_for_one_port_the_second_is_a_comment(imports):
    found = imports("vllm serve a/b\nvllm serve a/c")

    assert list(found.services) == ["llm"]
    assert "  #   model: a/c\n" in found.text


def test_a_fleet_file_that_needs_a_change_is_printed_with_its_fault(tmp_path):
    (tmp_path / "launch.sh").write_text("vllm serve a/b --enable-auto-tool-choice")

    done = invoke("import", tmp_path / "launch.sh")

    assert (done.status, "model: a/b" in done.stdout) == (1, True)
    assert "Add tool-call-parser." in done.stderr


TEXT = st.text(" \n\\\"'$`#;&|(){}[]<>*?!=:,-%é0aZ", min_size=1, max_size=12).map("x{}".format)
ARGS = {
    "vllm": {
        "max-model-len": st.integers(4096, 9999),
        "enable-prefix-caching": st.booleans(),
        "tool-call-parser": TEXT,
        "hf-overrides": st.fixed_dictionaries({"a": TEXT | st.floats(0, 1) | st.none()}),
        "cudagraph-capture-sizes": st.lists(st.integers(1, 9), min_size=1, max_size=3),
    },
    "sglang": {"tool-call-parser": TEXT, "disable-radix-cache": st.just(True)},
    "tgi": {"otlp-service-name": TEXT, "cuda-graphs": st.just([1, 2])},
    "fastdeploy": {"reasoning-parser": TEXT, "max-model-len": st.integers(4096, 9999)},
    "llamacpp": {"grammar": TEXT, "mmap": st.booleans(), "seed": st.integers(-1, 9)},
}


@pytest.mark.parametrize("engine", ARGS)
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_rendered_launch_script_imports_to_the_same_launch(imports, render, engine, data):
    accelerator = CPU if engine == "llamacpp" else NVIDIA
    first = render(
        engine,
        accelerator,
        args=data.draw(st.fixed_dictionaries({}, optional=ARGS[engine])),
        env=data.draw(st.dictionaries(st.sampled_from(["A", "b_2"]), TEXT)),
        port=data.draw(st.integers(1024, 9000)),
        tensor_parallel=1 if engine == "llamacpp" else data.draw(st.sampled_from([1, 2, 8])),
    )
    script = first.spec.release(Layout()).files["launch-0.sh"].content

    again = imports(script, kind=accelerator["kind"])

    assert (again.flags, again.env) == (first.flags, first.env)
    assert again.launches[0].argv[:3] == first.launches[0].argv[:3]
