"""The timing model. It reads a trace and nothing else, so it treats every kernel alike.

`compiler` makes the changes that AWS's compiler would, `dependencies` finds what each instruction
must wait for, `costs` prices one, and `schedule` plays them all on the `engines`.
"""
