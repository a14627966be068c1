from argparse import ArgumentParser


class FlexibleArgumentParser(ArgumentParser):
    pass


class EngineError(Exception):
    pass
