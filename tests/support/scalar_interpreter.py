"""One statement at a time on Python numbers: too slow to use, and too plain to be wrong.

It covers what the evaluator's random programs hold: int32 arithmetic, with none of the rules for reductions.
"""

import operator

from looprules.tir import nodes as n

OPERATORS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, "==": operator.eq, "min": min, "max": max},
}


def interpret(func, *arrays):
    run(func.body, dict(zip(func.params, arrays, strict=True)))


def run(body, env):
    env = dict(env)
    for stmt in body:
        match stmt:
            case n.Store():
                env[stmt.buffer][position(stmt, env)] = value(stmt.value, env)
            case n.Let():
                env[stmt.var] = value(stmt.value, env)
            case n.Alloc():
                env[stmt.buffer] = {}
            case n.Loop():
                for i in range(value(stmt.extent, env)):
                    run(stmt.body, env | {stmt.var: i})
            case n.If():
                run(stmt.then if value(stmt.condition, env) else stmt.otherwise, env)
            case n.While():
                while value(stmt.condition, env):
                    run(stmt.body, env)
            case n.Block() if value(stmt.predicate, env):
                inner = env | {it.var: value(it.value, env) for it in stmt.iters}
                if all(inner[it.var] == 0 for it in stmt.iters if it.kind == "reduce"):
                    run(stmt.init, inner)
                run(stmt.body, inner)


def position(access, env):
    indices = tuple(value(index, env) for index in access.indices)
    if not all(0 <= i < value(extent, env) for i, extent in zip(indices, access.buffer.shape, strict=True)):
        raise IndexError(access.buffer.name)
    return indices


def value(expr, env):
    match expr:
        case n.Const():
            return expr.value
        case n.Var():
            return env[expr]
        case n.Load():
            return int(env[expr.buffer][position(expr, env)])
        case n.Select():
            return value(expr.then if value(expr.condition, env) else expr.otherwise, env)
        case n.Binary(op="and"):
            return value(expr.a, env) and value(expr.b, env)
        case n.Binary():
            result = OPERATORS[expr.op](value(expr.a, env), value(expr.b, env))
            return (result + 2**31) % 2**32 - 2**31
    raise NotImplementedError(expr)
