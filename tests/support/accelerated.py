"""Dresses a lab host as a Gaudi or NVIDIA host, with the stand-ins in standins/."""

import json
import shutil
from pathlib import Path

from tests.support import models

RUNTIME = "/opt/engines"
SITE = f"{RUNTIME}/lib/python3.11/site-packages"
KINDS = {
    "gaudi": {"tool": "hl-smi", "driver": "1.22.0-4f2c1de", "package": "fastdeploy_intel_hpu"},
    "nvidia": {"tool": "nvidia-smi", "driver": "580.95.05", "package": "fastdeploy_gpu"},
}
MODELS = {
    "ERNIE-4.5-21B-A3B-Paddle": models.ERNIE_21B,
    "ERNIE-4.5-300B-A47B-Paddle": models.ERNIE_300B,
    "Llama-2-70b-chat-hf": models.LLAMA_70B,
}

# The module of each index, as one real host has dealt them.
MODULES = (2, 6, 3, 7, 0, 4, 5, 1)

_STANDINS = Path(__file__).with_name("standins")


def dress(host, kind, cards=8, fastdeploy="2.4.0", tgi="1.2.0", driver=None, failed=()):
    undress(host)
    vendor = KINDS[kind]
    shutil.copytree(_STANDINS, host.path(SITE))
    facts = {"cards": cards, "driver": driver or vendor["driver"], "tgi": tgi, "failed": failed}
    files = {
        "/etc/standin.json": json.dumps(facts),
        "/etc/standin-calls.log": "",
        "/etc/profile.d/habanalabs.sh": "export HABANA_PROFILE=profile_api_light FROM_VENDOR=$NONE",
        **{f"/etc/standin-cards/{card}": "" for card in range(cards)},
        f"/usr/local/bin/{vendor['tool']}": (_STANDINS / "bin/smi.py").read_text(),
        f"{RUNTIME}/pyvenv.cfg": "home = /usr/bin",
        **{
            f"{RUNTIME}/bin/text-generation-{part}": (_STANDINS / "bin/tgi.py").read_text()
            for part in ("launcher", "router")
        },
        f"{SITE}/{vendor['package']}-{fastdeploy}.dist-info/METADATA": f"Version: {fastdeploy}",
        f"{SITE}/paddle_custom_device/intel_hpu/libcustom_tpc_perf_lib.so": "",
    }
    for name, text in files.items():
        host.path(name).parent.mkdir(parents=True, exist_ok=True)
        host.path(name).write_text(text)
        host.path(name).chmod(0o755 if "/bin/" in name else 0o666)
    for name in ("python", "python3"):
        host.path(f"{RUNTIME}/bin/{name}").symlink_to("/usr/bin/python3")
    for name, model in MODELS.items():
        models.write_model(host.path(f"/models/{name}"), model)
    if kind == "gaudi":
        deal_indexes(host, [module for module in MODULES if module < cards])


def deal_indexes(host, modules):
    host.run(f"python3 {SITE}/bin/accel.py {' '.join(map(str, modules))}")


def undress(host):
    host.run(
        f"rm -rf {RUNTIME} /models /etc/standin* /etc/profile.d/habana* /usr/local/bin/*-smi "
        "/dev/accel /run/standin-classes/accel"
    )
