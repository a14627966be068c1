"""All that a controller can ask of a host. A handler's module is imported at its first use."""

_BY_MODULE = {
    "probe.service.evidence": "measurements",
    "probe.service.gateways": (
        "routes streams require_reach unheard_watchdogs knock gateway_secrets"
    ),
    "probe.service.usage": "sum_usage",
    "probe.llm.ready": "listed_models",
    "probe.service.endpoint": "answer_at_once",
    "probe.jobs.progress": "hung_replicas read_load",
    "probe.service.history": "read_history",
    "probe.jobs.live_status": "list_cards real_answers replica_states rank_state explain_rank",
    "probe.host.fabric": "describe_fabric free_port await_peers try_peer place_beside",
    "probe.host.servers": "running_servers",
    "probe.host.weights": "stamp_weights hash_weights",
    "probe.service.ranks": "unheard_peers uses_tcp",
    "probe.host.disk": "shortfalls",
    "probe.devices.usage": "stray_complaint",
    "probe.survey": "survey survey_services",
    "probe.host.system": "boot_id",
    "probe.service.tailing": "read_logs",
    "agent.background.batches": "put_prompts read_outputs",
    "agent.background.benches": "begin_bench put_harness",
    "agent.service.checkpoints": (
        "open_checkpoint close_checkpoint check_return require_key go_back"
    ),
    "agent.service.copies": "export_checkpoint import_checkpoint",
    "agent.rpc.code": "put_code",
    "agent.service.evidence": "send_evidence keep_failure",
    "agent.service.draining": "await_requests",
    "agent.service.gateways": "set_gateway close_gateway stop_gateway remove_gateway",
    "agent.host.history": "note read_clock",
    "agent.storage.caches": "pack_cache unpack_cache read_pack set_cache_aside settle_cache",
    "agent.storage.page_cache": "read_ahead",
    "agent.process.watchdog": "set_watchdog",
    "agent.storage.images": "pull_image load_image",
    "agent.background.jobs": "attend follow wait_out",
    "agent.host.kernel": "unload load build_modules configure reboot await_boot",
    "agent.background.launcher": "expect_jobs",
    "agent.service.tune_lease": "borrow pause_for give_back",
    "agent.host.lock": "lock",
    "agent.host.maintenance": "mark_drained unmark_drained",
    "agent.host.needrestart": "ward_off_needrestart",
    "agent.service.ownership": "require_owners adopt",
    "agent.host.packages": "fetch_key add_repository offered prefer finish_installing hold",
    "agent.storage.peers": "share pull",
    "agent.process.pauses": "verification",
    "agent.host.proxy": "use_proxy",
    "agent.storage.pruning": "prune",
    "agent.storage.releases": "put_release",
    "agent.host.reserve": "keep_reserve is_nearly_full",
    "agent.storage.runtimes": "build_runtime try_runtime",
    "agent.service.secret_names": "require_secrets",
    "agent.service.lifecycle": (
        "require_staged halt await_ports install switch start_again admit_gateway close_ports "
        "set_proof store_proof stop remove uninstall"
    ),
    "agent.storage.store": "begin download put finish entries_of verify",
    "agent.process.systemd": "put_card_files",
    "agent.service.takeover": "replace restore are_listening",
}
MODULES = {
    request: module for module, requests in _BY_MODULE.items() for request in requests.split()
}

# These go on beside other requests: a model arrives while a runtime is built, and a gateway is
# changed while its own host is being verified.
CONCURRENT = {"begin", "download", "put", "finish", "entries_of", "share", "pull", "follow"}
# So that services that hang are waited for together.
CONCURRENT |= {"real_answers", "answer_at_once", "hung_replicas"}
# These take minutes, during which this host's gateway must go on draining others.
CONCURRENT |= {"read_ahead", "pack_cache", "unpack_cache", "hash_weights"}
# So that peers which drop packets are waited for together.
CONCURRENT |= {"try_peer", "listed_models"}

# A revert needs these, so a full disk gives them some of the reserve (agent/host/reserve.py).
USE_RESERVE = {
    *("lock", "open_checkpoint", "close_checkpoint", "start_again", "follow", "set_proof", "note"),
    *("set_gateway", "stop", "mark_drained"),
}

# What a survey imports. Only this much travels at first, as most runs need no more.
FIRST_MODULES = {
    *("agent.main", "agent.host.proxy", "agent.rpc.code", "agent.rpc.registry", "agent.rpc.wire"),
    *("probe.commands", "probe.errors", "probe.layout", "probe.masking", "probe.records"),
    *("probe.files", "probe.survey"),
    *("probe.devices.confining", "probe.devices.drop_ins", "probe.devices.usage"),
    *("probe.host.containers", "probe.host.models", "probe.host.packages", "probe.host.ports"),
    *("probe.host.system", "probe.host.toolchain", "probe.service.checkpoints"),
    *("probe.service.damage", "probe.service.endpoint", "probe.service.gateways"),
    *("probe.service.history", "probe.service.supervisors", "probe.service.unused"),
    "probe.service.watchdog",
}
