from seqjax.engine.step import Unsupported


def check(step):
    raise Unsupported("no kernel")
