"""The controller's own copy of MLPerf's LoadGen, which is an extra."""

from importlib.metadata import Distribution, PackageNotFoundError, distribution

from inferfleet.errors import Failure

PACKAGE = "mlcommons-loadgen"


def installed_loadgen() -> Distribution:
    try:
        return distribution(PACKAGE)
    except PackageNotFoundError:
        raise Failure("LoadGen is not installed. Run: pip install 'inferfleet[loadgen]'") from None
