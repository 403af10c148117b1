"""A shell's whole-number arithmetic, through Python's parser. Nothing is compiled or run."""

import ast
import operator
from collections.abc import Callable

_LONGEST = 500
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: lambda left, right: left - int(left / right) * right,
    ast.Pow: lambda left, right: int(float(left) ** right),
    ast.LShift: lambda left, right: int(left * 2.0**right),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(expression: str) -> int | None:
    """None where it holds anything but numbers and the common operators."""
    if len(expression) > _LONGEST or "#" in expression:
        return None
    try:
        spelt = expression.replace("&&", " and ").replace("||", " or ").strip()
        return int(_value(ast.parse(f"({spelt or 0})", mode="eval").body))
    except (SyntaxError, ValueError, KeyError, ArithmeticError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand)
        case ast.BoolOp(op=joint, values=values):
            return (all if isinstance(joint, ast.And) else any)(map(_value, values))
        case ast.BinOp(left=left, op=sign, right=right):
            return _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            return _OPERATORS[type(comparison)](_value(left), _value(right))
    raise ValueError(node)
