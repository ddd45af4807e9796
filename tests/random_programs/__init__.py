"""Random jtile programs, with a NumPy model of what they must give.

    case = generate(seed)             # `smooth=True` for derivatives, `without={"conv2d"}` to leave ops out
    print(case.source)                # plain Python, which runs on jtile and on the model alike
    args = case.inputs(trial)         # arrays, `jt.Packed`s and ints; the shapes are the same in every trial
    with case.costs():                # a random CPU cost model, under which even small programs are tiled
        results = jt.kernel(case.function)(*args)
    case.verify(args, results)        # allows for rounding, and for the ties that rounding can break
    case.reference(*args)             # float64 throughout, for finite differences

`python -m random_programs` runs the search; `make fuzz` runs it long.
"""

from random_programs.case import Case
from random_programs.generator import generate

__all__ = ["Case", "generate"]
