"""Scans, general reducers and top-k selections, each in several spellings, for rows of any length `m`."""

import re
import textwrap

from support.builders import function

LOWEST = 'T.float32("-inf")'


def rows(params, start, step, end="", temps="", steps="m"):
    """For each row `i`: `start`, then `step` for each `j`, then `end`."""
    loop = f"for j in range({steps}):\n" + textwrap.indent(textwrap.dedent(step).strip("\n"), "    ")
    parts = (textwrap.dedent(part).strip("\n") for part in (start, step and loop, end) if part)
    return params, temps, "for i in range(n):\n" + textwrap.indent("\n".join(parts), "    ")


def sized(program, **sizes):
    """`program` with these sizes as literals."""
    for name, value in sizes.items():
        program = [re.sub(rf"\b{name}\b", str(value), text) for text in program]
    return function(*program)


XY = "X[n,m] Y[n,m]"
SCANS = {
    "inclusive": rows(XY, "s = 0.0", "s += X[i, j]\nY[i, j] = s"),
    "exclusive": rows(
        "X[n,m]:int32 Y[n,m]:int32 Total[n]:int32", "s = 5", "Y[i, j] = s\ns += X[i, j]", "Total[i] = s"
    ),
    "reversed": rows(XY, "s = 0.0", "s += X[i, m - 1 - j]\nY[i, m - 1 - j] = s"),
    "in place": rows("X[n,m]", "s = 0.0", "s += X[i, j]\nX[i, j] = s"),
    "in place, no local": rows("X[n,m]", "", "X[i, j] += X[i, j - 1]", steps="1, m"),
    "peeled": rows(XY, "Y[i, 0] = X[i, 0]", "Y[i, j] = Y[i, j - 1] + X[i, j]", steps="1, m"),
    "peeled, exclusive": rows(XY, "Y[i, 0] = 0.0", "Y[i, j] = Y[i, j - 1] + X[i, j - 1]", steps="1, m"),
    "peeled, reversed": rows(
        XY, "Y[i, m - 1] = X[i, m - 1]", "Y[i, m - 1 - j] = Y[i, m - j] + X[i, m - 1 - j]", steps="1, m"
    ),
    "guarded": rows(XY, "", "Y[i, j] = X[i, j] + T.if_then_else(j > 0, Y[i, j - 1], 0.0)"),
    "flat": rows("X[n*m] Y[n*m]", "s = 0.0", "s += X[i * m + j]\nY[i * m + j] = s"),
    "columns": (
        "X[m,n] Y[m,n]",
        "",
        "for j, i in T.grid(m, n):\n    Y[j, i] = X[j, i] + (Y[j - 1, i] if j > 0 else 0.0)",
    ),
    "whole array": (XY, "", "s = 0.0\nfor i, j in T.grid(n, m):\n    s += X[i, j]\n    Y[i, j] = s"),
    "maximum": rows(XY, f"s = {LOWEST}", "s = T.max(s, X[i, j])\nY[i, j] = s"),
    "argmax, last ties": rows(
        "X[n,m]:int32 At[n,m]:int32",
        "s = -1\na = 0",
        "if X[i, j] >= s:\n    s = X[i, j]\n    a = j\nAt[i, j] = a",
    ),
    "linear": rows("A[n,m] " + XY, "h = 1.0", "h = T.sigmoid(A[i, j]) * h + X[i, j]\nY[i, j] = h"),
    "moving average": rows("H[n] " + XY, "h = H[i]", "h += 0.25 * (X[i, j] - h)\nY[i, j] = h"),
    "segmented": rows(
        "F[n,m]:int32 " + XY, "s = 0.0", "if F[i, j] == 0:\n    s = 0.0\ns += X[i, j]\nY[i, j] = s"
    ),
    "fill forward": rows(XY, "s = 0.0", "if X[i, j] > 1.5:\n    s = X[i, j]\nY[i, j] = s"),
    "differences": rows(XY, "s = 0.0", "Y[i, j] = X[i, j] - s\ns = X[i, j]"),
    "twice": rows("X[n,m]:int32 Y[n,m]:int32", "s = 0\nt = 0", "s += X[i, j]\nt += s\nY[i, j] = t"),
    "count below": rows(
        "X[n,m]:int32 Y[n]:int32", "s = 0\nc = 0", "if s < 40:\n    c += 1\ns += X[i, j]", "Y[i] = c"
    ),
    "log cumsum exp": rows(
        XY,
        "top = -1e30\ns = 0.0",
        "new = T.max(top, X[i, j])\ns = s * T.exp(top - new) + T.exp(X[i, j] - new)\n"
        "top = new\nY[i, j] = top + T.log(s)",
    ),
    "running variance": rows(
        XY,
        "mean = 0.0\nq = 0.0",
        "d = X[i, j] - mean\nmean += d / T.float32(j + 1)\nq += d * (X[i, j] - mean)\nY[i, j] = q",
    ),
    "running second": rows(
        XY, "a = -9.0\nb = -9.0", "b = T.max(b, T.min(a, X[i, j]))\na = T.max(a, X[i, j])\nY[i, j] = b"
    ),
    "first crossing": rows(
        "X[n,m]:int32 Y[n]:int32", "s = 0\nY[i] = -1", "s += X[i, j]\nif Y[i] < 0 and s > 20:\n    Y[i] = j"
    ),
    "break at a total": rows(
        "X[n,m]:int32 Y[n]:int32 S[n]:int32",
        "s = 0\ndone = False\nY[i] = m",
        "if not done:\n    s += X[i, j]\n    if s > 20:\n        Y[i] = j\n        done = True",
        "S[i] = s",
    ),
    "saturating": rows(XY, "s = 0.0", "Y[i, j] = s\nif s < 2.0:\n    s += X[i, j]"),
    "while": rows(
        "X[n,m] Y[n]:int32",
        "s = 0.0\nj = 0\nwhile j < m and s + X[i, j] < 2.0:\n    s += X[i, j]\n    j += 1",
        "",
        "Y[i] = j",
    ),
    "horner": rows("X[n,m] Y[n]", "h = 0.0", "h = h * 0.9 + X[i, j]", "Y[i] = h"),
}
NUCLEUS = (
    XY,
    "Cum[n,m]",
    f"""
    for i in range(n):
        top = {LOWEST}
        for j in range(m):
            top = T.max(top, X[i, j])
        z = 0.0
        for j in range(m):
            z += T.exp(X[i, j] - top)
        s = 0.0
        for j in range(m):
            s += T.exp(X[i, j] - top) / z
            Cum[i, j] = s
        for j in range(m):
            Y[i, j] = T.max(Cum[i, j] - 0.5 * s, 0.0)
    """,
)
SERIAL = {
    "nonlinear": rows(XY, "h = 0.0", "h = T.tanh(0.5 * h + X[i, j])\nY[i, j] = h"),
    "nonlinear columns": rows("X[m,n] Y[m,n]", "h = 0.0", "h = T.tanh(0.5 * h + X[j, i])\nY[j, i] = h"),
    "16-bit": rows("X[n,m]:float16 Y[n,m]:float16", "s = T.float16(0)", "s += X[i, j]\nY[i, j] = s"),
    "state space": rows(
        "U[m,n] A[n,4] B[m,4] Y[m,n]",
        'h = T.alloc_buffer((4,), scope="local")\nfor k in range(4):\n    h[k] = 0.0',
        """
        y = 0.0
        for k in range(4):
            h[k] = T.sigmoid(A[i, k]) * h[k] + B[j, k] * U[j, i]
            y += h[k]
        Y[j, i] = y
        """,
    ),
    "state space, resumed": (
        "U[m,n] A[n,4] H[n,4] Y[m,n]",
        "",
        """
        for j, i in T.grid(m, n):
            y = 0.0
            for k in range(4):
                H[i, k] = T.sigmoid(A[i, k]) * H[i, k] + U[j, i]
                y += H[i, k]
            Y[j, i] = y
        """,
    ),
}

TWO = "X[n,m] A[n] B[n]"
RESULTS = "A[i] = a\nB[i] = b"
REDUCERS = {
    "welford": rows(
        TWO, "a = 0.0\nb = 0.0", "d = X[i, j] - a\na += d / T.float32(j + 1)\nb += d * (X[i, j] - a)", RESULTS
    ),
    "welford, masked": rows(
        TWO,
        "a = 0.0\nb = 0.0\nc = 0",
        """
        if X[i, j] > -0.5:
            c += 1
            d = X[i, j] - a
            a = (a * T.float32(c - 1) + X[i, j]) / T.float32(c)
            b += d * d * T.float32(c - 1) / T.float32(c)
        """,
        RESULTS,
    ),
    "covariance": rows(
        "Z[n,m] " + TWO,
        "a = 0.0\nz = 0.0\nb = 0.0",
        "w = 1.0 / T.float32(j + 1)\nd = X[i, j] - a\na += d * w\nz += (Z[i, j] - z) * w\nb += d * (Z[i, j] - z)",
        RESULTS,
    ),
    "best two": rows(
        TWO,
        f"a = {LOWEST}\nb = {LOWEST}",
        "if X[i, j] > a:\n    b = a\n    a = X[i, j]\nelif X[i, j] > b:\n    b = X[i, j]",
        RESULTS,
    ),
    "first hit": rows(
        TWO,
        "a = -1.0\nb = 0.0\nhit = False",
        "if not hit and X[i, j] > 1.5:\n    hit = True\n    a = X[i, j]",
        RESULTS,
    ),
    "last hit": rows(TWO, "", "if X[i, j] > 1.5:\n    A[i] = X[i, j]\n    B[i] = T.float32(j)"),
    "worst two": rows(
        TWO, "a = 9.0\nb = 0.5", "b = T.min(b, T.max(a, X[i, j]))\na = T.min(a, X[i, j])", RESULTS
    ),
}

BEST = "X[n,m] V[n,K] I[n,K]:int32"
EMPTY = f"for r in range(K):\n    V[i, r] = {LOWEST}\n    I[i, r] = -1"
INSERT = """
    q = K
    while q > 0 and V[i, q - 1] < X[i, j]:
        if q < K:
            V[i, q] = V[i, q - 1]
            I[i, q] = I[i, q - 1]
        q -= 1
    if q < K:
        V[i, q] = X[i, j]
        I[i, q] = j
"""
BUBBLE = """
    if X[i, j] > V[i, K - 1]:
        V[i, K - 1] = X[i, j]
        I[i, K - 1] = j
        for back in range(K - 1):
            q = K - 1 - back
            if V[i, q] > V[i, q - 1]:
                v = V[i, q]
                at = I[i, q]
                V[i, q] = V[i, q - 1]
                I[i, q] = I[i, q - 1]
                V[i, q - 1] = v
                I[i, q - 1] = at
"""
SHIFT = """
    for r in range(K - 1, -1, -1):
        if X[i, j] > V[i, r]:
            if r + 1 < K:
                V[i, r + 1] = V[i, r]
                I[i, r + 1] = I[i, r]
            V[i, r] = X[i, j]
            I[i, r] = j
"""
BY_MASK = "Won[i, j] == 0", "for j in range(m):\n    Won[i, j] = 0", "Won[n,m]:int32"


def flat(text):
    text = re.sub(r"([XW])\[i, ", r"\1[i * m + ", re.sub(r"([VI])\[i, ", r"\1[i * K + ", text))
    return text.replace("[n,", "[n*")


def rounds(test, start="", after="", before="", temps="", x="X[i, j]"):
    """Repeated argmax over the elements that pass `test`."""
    search = f"{before}\nif {test} and {x} > best:\n    best = {x}\n    at = j".strip("\n")
    each = f"best = {LOWEST}\nat = 0\nfor j in range(m):\n{textwrap.indent(search, '    ')}\n"
    each += f"V[i, r] = best\nI[i, r] = at\n{after}"
    return rows(BEST, f"{start}\nfor r in range(K):\n{textwrap.indent(each, '    ')}", "", temps=temps)


TOP_K = {
    "insertion": rows(BEST, EMPTY, INSERT),
    "insertion, last ties": rows(BEST, EMPTY, INSERT.replace("] < X", "] <= X")),
    "insertion, smallest": rows(BEST, EMPTY.replace(LOWEST, "3.0"), INSERT.replace("] < X", "] > X")),
    "insertion, masked": rows(BEST, EMPTY, "if j % 3 != 0:" + INSERT),
    "bubble": rows(BEST, EMPTY, BUBBLE),
    "swaps, no positions": rows(
        "X[n,m] V[n,K]",
        f"for r in range(K):\n    V[i, r] = {LOWEST}",
        "x = X[i, j]\nfor r in range(K):\n    if x > V[i, r]:\n"
        "        v = V[i, r]\n        V[i, r] = x\n        x = v",
    ),
    "two locals": rows(
        "X[n,m] A[n]:int32 B[n]:int32",
        f"u = {LOWEST}\nv = {LOWEST}\na = -1\nb = -1",
        "if X[i, j] > u:\n    v = u\n    b = a\n    u = X[i, j]\n"
        "    a = j\nelif X[i, j] > v:\n    v = X[i, j]\n    b = j",
        RESULTS,
    ),
    "rounds, by index": rounds(
        "not won", before="won = False\nfor q in range(r):\n    if I[i, q] == j:\n        won = True"
    ),
    "rounds, by mask": rounds(*BY_MASK[:2], "Won[i, at] = 1", temps=BY_MASK[2]),
    "rounds, on a copy": rounds(
        "True",
        "for j in range(m):\n    W[i, j] = X[i, j]",
        f"W[i, at] = {LOWEST}",
        temps="W[n,m]",
        x="W[i, j]",
    ),
    "rounds, in order": rounds(
        "(r == 0 or X[i, j] < V[i, r - 1] or (X[i, j] == V[i, r - 1] and j > I[i, r - 1]))"
    ),
    "rounds, distinct": rounds("X[i, j] < last", 'last = T.float32("inf")', "last = best"),
    "rounds, marked if found": rounds(*BY_MASK[:2], "if at >= 0:\n    Won[i, at] = 1", temps=BY_MASK[2]),
    "rounds outermost": (
        BEST,
        "W[n,m]",
        f"""
        for i, j in T.grid(n, m):
            W[i, j] = X[i, j]
        for r in range(K):
            for i, j in T.grid(n, m):
                with T.block("search"):
                    vi, vr, vj = T.axis.remap("SSR", [i, r, j])
                    with T.init():
                        V[vi, vr] = {LOWEST}
                        I[vi, vr] = 0
                    if W[vi, vj] > V[vi, vr]:
                        V[vi, vr] = W[vi, vj]
                        I[vi, vr] = vj
            for i in range(n):
                W[i, I[i, r]] = {LOWEST}
        """,
    ),
    "shifting": rows(BEST, EMPTY, SHIFT),
}
TOP_K |= {
    f"{name}, flat": [flat(text) for text in TOP_K[name]] for name in ("insertion", "rounds, on a copy")
}
# These are a top-k only in rows without a NaN.
TOP_K_OF_NUMBERS = {
    "not below": rows(BEST, EMPTY, INSERT.replace("V[i, q - 1] < X[i, j]", "not V[i, q - 1] >= X[i, j]")),
    "network": rows(
        "X[n,m] V[n,K]",
        f"for r in range(K):\n    V[i, r] = {LOWEST}",
        "x = X[i, j]\nfor r in range(K):\n    v = T.min(V[i, r], x)\n    V[i, r] = T.max(V[i, r], x)\n    x = v",
    ),
    "from the first element": [
        text.replace(f"best = {LOWEST}", "best = W[i, 0]").replace(
            "range(m):\n            if", "range(1, m):\n            if"
        )
        for text in TOP_K["rounds, on a copy"]
    ],
    "none yet": [
        text.replace("at = 0", "at = -1").replace("X[i, j] > best", "(at < 0 or X[i, j] > best)")
        for text in TOP_K["rounds, marked if found"]
    ],
}
