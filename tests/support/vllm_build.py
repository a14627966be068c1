"""Real vLLM for machines without a card: environments that parse, and one that also serves.

PyPI has only CUDA wheels. Their Python code is all that a parser needs; to serve, the CPU kernels
are compiled from the same release's source. This is a build for tests, not vLLM's supported one.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urljoin

HOME = Path("/var/tmp/inferfleet-vllm")
ON_HOSTS = "/opt/vllm"
SERVING = "0.30.0"
TORCH = "torch==2.13.0"
# What a release imports but its common requirements leave out, or leave too loose.
EXTRAS = {
    "0.6.6": ["transformers==4.47.1", "setuptools==77.0.3"],
    "0.30.0": ["numba==0.65.0", "setuptools==77.0.3"],
    "0.35.0": ["setuptools==77.0.3"],
}
KERNELS = [
    *("cpu/activation", "cpu/cpu_attn", "cpu/cpu_fused_moe", "cpu/layernorm", "cpu/mamba_cpu"),
    *("cpu/mla_decode", "cpu/pos_encoding", "cpu/sgl-kernels/fla", "cpu/spec_decode_utils"),
    *("cpu/torch_bindings", "cpu/utils", "moe/dynamic_4bit_int_moe_cpu"),
]


def environment(version):
    """Built once, and named by what goes into it."""
    recipe = hashlib.sha256(repr((TORCH, EXTRAS[version], KERNELS)).encode()).hexdigest()[:10]
    folder = HOME / f"{version}-{recipe}"
    if not (folder / "built").exists():
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            source = _unpack_source(version, Path(scratch))
            _install(version, source, folder)
            if version == SERVING:
                _compile_kernels(source, folder)
        (folder / "built").touch()
    return folder


def copy_to(host):
    """The one that serves, to run on a lab host's own Python."""
    subprocess.run(["cp", "-a", environment(SERVING), host.path(ON_HOSTS)], check=True)
    host.run(
        f"cd {ON_HOSTS}; echo 'home = /usr/bin' >pyvenv.cfg; ln -sf /usr/bin/python3 bin/python; "
        f"ln -sf python bin/python3; sed -i '1s|.*|#!{ON_HOSTS}/bin/python|' bin/vllm"
    )


def _run(*argv, **options):
    return subprocess.check_output([*map(str, argv)], text=True, **options).strip()


def _unpack_source(version, scratch):
    """Asked of pip's index directly, because `pip download` would start building it."""
    options = _run(sys.executable, "-m", "pip", "download", "--help").replace("\n", " ")
    default = re.search(r"--index-url.*?\(default\s+(\S+?)\)", options)[1]
    page = f"{os.environ.get('PIP_INDEX_URL', default).rstrip('/')}/vllm/"
    with urllib.request.urlopen(page) as listing:
        link = re.search(rf'href="([^"]*/vllm-{version}\.tar\.gz)', listing.read().decode())[1]
    download = urllib.request.urlopen(urljoin(page, link))
    with download, tarfile.open(fileobj=download, mode="r|gz") as archive:
        archive.extractall(scratch, filter="data")
    return scratch / f"vllm-{version}"


def _install(version, source, folder):
    _run(sys.executable, "-m", "venv", folder)
    pip = [folder / "bin/python", "-m", "pip", "--quiet", "--quiet"]
    (common,) = [*source.glob("requirements/common.txt"), *source.glob("requirements-common.txt")]
    _run(*pip, "install", TORCH, "--requirement", common, *EXTRAS[version])
    _run(*pip, "install", "--no-deps", f"vllm=={version}")
    _run(*pip, "uninstall", "--yes", "triton")


def _compile_kernels(source, folder):
    python = folder / "bin/python"
    site, headers = (
        Path(_run(python, "-c", f"import sysconfig; print(sysconfig.get_path('{name}'))"))
        for name in ("platlib", "include")
    )
    _run(python, "generate_cpu_attn_dispatch.py", cwd=source / "csrc/cpu")
    # oneDNN's source is not in the package. Without its operators vLLM uses torch's own.
    bindings = source / "csrc/cpu/torch_bindings.cpp"
    guard = "\n#if defined(__AVX512F__) ||"
    bindings.write_text(bindings.read_text().replace(f"{guard} defined(__AVX2__) ||", guard))
    torch = site / "torch"
    folders = [
        source / "csrc",
        headers,
        torch / "include",
        torch / "include/torch/csrc/api/include",
    ]
    macros = ["NDEBUG", "Py_LIMITED_API=3", "TORCH_EXTENSION_NAME=_C"]
    macros += ["VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED"]
    compiler = ["g++", "-c", "-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c"]
    compiler += [*(f"-I{path}" for path in folders), *(f"-D{macro}" for macro in macros)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda name: _run(*compiler, f"csrc/{name}.cpp", cwd=source), KERNELS))
    libraries = [f"-L{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10"]
    built = site / "vllm/_C_AVX2.abi3.so"
    _run("g++", "-shared", "-fopenmp", *source.glob("*.o"), *libraries, "-o", built)
    # The names that vLLM imports on a machine with AVX-512.
    for name in ("_C", "_C_AVX512"):
        built.with_name(f"{name}.abi3.so").symlink_to(built.name)


if __name__ == "__main__":
    for release in sys.argv[1:] or EXTRAS:
        print(environment(release))
