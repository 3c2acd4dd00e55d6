"""Compiles functions to programs, and runs programs by key."""

from embedrock.runtime.keys import execute, execute_and_update_variables, release
from embedrock.runtime.program import Program, compile

__all__ = ["Program", "compile", "execute", "execute_and_update_variables", "release"]
