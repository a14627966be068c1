"""The sizes that FastDeploy runs with: a flag's value, or its own default."""

from inferfleet.engines.settings import Flags, count

_DEFAULTS = {"--block-size": 64, "--max-model-len": 2048, "--max-num-seqs": 8}


def size(flags: Flags, flag: str) -> int:
    return count(flags, flag) or _DEFAULTS[flag]
