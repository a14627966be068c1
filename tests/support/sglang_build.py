"""Real SGLang for machines without a card: an environment that serves on the CPU.

PyPI has only CUDA wheels, but with PyTorch's own attention SGLang calls none of their kernels.
This is a build for tests, not SGLang's supported one.
"""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.vllm_build import TORCH

HOME = Path("/var/tmp/inferfleet-sglang")
ON_HOSTS = "/opt/sglang"
SERVING = "1.0.1"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What a service needs to run on this build.
ARGS = {"attention-backend": "torch_native", "dtype": "float32", "context-length": 1024}
ENV = {"TORCHDYNAMO_DISABLE": 1, "OMP_NUM_THREADS": 1, "SGLANG_CPU_OMP_THREADS_BIND": "0-1"}
# What it imports on the CPU. The rest of its requirements are gigabytes of CUDA.
PACKAGES = [
    *(TORCH, "transformers==5.19.0", "compressed-tensors==0.18.0", "xgrammar==0.2.9"),
    *("apache-tvm-ffi==0.1.11", "openai==2.8.0", "openai-harmony==0.0.4", "meteorjson>=3.13,<4"),
    *("aiohttp", "anthropic", "blake3", "distro", "easydict", "einops", "fastapi", "gguf"),
    *("IPython", "msgspec", "orjson", "partial_json_parser", "pillow<13", "prometheus-client"),
    *("psutil", "pybase64", "python-dateutil", "python-multipart", "pyzmq", "requests", "scipy"),
    *("sentencepiece", "setproctitle", "soundfile", "tiktoken", "uvicorn", "uvloop", "xxhash"),
    *("dill", "jsonschema", "zstandard"),
]
WITHOUT_REQUIREMENTS = [f"sglang=={SERVING}", "triton==3.9.0", "torchvision==0.28.0"]
PATCHES = {
    # It registers operators that only its CUDA library has.
    "torchvision/_meta_registrations.py": "",
    "sgl_kernel.py": """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} is not in this build")

    return kernel
""",
}
_UNTIE = """
import sys, torch, transformers
name, folder = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name)
model.config.tie_word_embeddings = False
model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
model.save_pretrained(folder)
transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
"""


def environment():
    """Built once, and named by what goes into it."""
    recipe = hashlib.sha256(repr((PACKAGES, WITHOUT_REQUIREMENTS, PATCHES)).encode()).hexdigest()
    folder = HOME / f"{SERVING}-{recipe[:10]}"
    if not (folder / "built").exists():
        shutil.rmtree(folder, ignore_errors=True)
        _run(sys.executable, "-m", "venv", folder)
        pip = [folder / "bin/python", "-m", "pip", "--quiet", "--quiet", "install"]
        _run(*pip, *PACKAGES)
        _run(*pip, "--no-deps", *WITHOUT_REQUIREMENTS)
        (site,) = folder.glob("lib/*/site-packages")
        for name, text in PATCHES.items():
            (site / name).write_text(text)
        (folder / "built").touch()
    return folder


def packages(version):
    """A folder for PYTHONPATH, which puts that release in the place of the environment's."""
    folder = HOME / f"packages-{version}"
    if version != SERVING and not (folder / "built").exists():
        shutil.rmtree(folder, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "--quiet", "--quiet", "install", "--no-compile"]
        _run(*pip, "--no-deps", "--target", folder, f"sglang=={version}")
        (folder / "built").touch()
    return folder


def copy_to(host):
    """To run on a lab host's own Python."""
    _run("cp", "-a", environment(), host.path(ON_HOSTS))
    host.run(
        f"cd {ON_HOSTS}; echo 'home = /usr/bin' >pyvenv.cfg; ln -sf /usr/bin/python3 bin/python; "
        f"ln -sf python bin/python3; sed -i '1s|.*|#!{ON_HOSTS}/bin/python|' bin/sglang"
    )


def write_untied_model(folder):
    """A pipeline's last stage has no embedding to take its output weights from."""
    _run(environment() / "bin/python", "-c", _UNTIE, MODEL, folder)
    return folder


def _run(*argv):
    subprocess.run([*map(str, argv)], check=True)


if __name__ == "__main__":
    print(environment())
