"""What the engines share on NVIDIA."""

# The driver that came with each CUDA release. An older one of the same major release runs
# prebuilt kernels, but may fail on those compiled at start.
PAIRED_DRIVERS = {
    "12.1": "530",
    "12.4": "550",
    "12.6": "560",
    "12.8": "570",
    "12.9": "575",
    "13.0": "580",
    "13.2": "595",
}
FAILURES = {
    r"Driver/library version mismatch": "the driver was upgraded while it was loaded. Reboot.",
    r"system not yet initialized|[Ee]rror 802": "nvidia-fabricmanager is not running.",
    r"driver version is insufficient|driver on your system is too old": (
        "the driver is too old for this build of the engine."
    ),
    r"invalid literal for int\(\) with base 10: 'MIG-": (
        "this release of the engine cannot select a MIG instance. Use a newer one, or a GPU with "
        "a single instance."
    ),
    r"CUDA out of memory|OutOfMemoryError|Out of memory error": (
        "a card ran out of memory. Use more cards, quantization, or a lower memory share."
    ),
}


def driver_floor(cuda: str) -> str:
    return {"11": "450", "12": "525"}.get(cuda.partition(".")[0], "580")


def paired_driver(cuda: str) -> str:
    return PAIRED_DRIVERS.get(cuda, driver_floor(cuda))
