"""The timing model. It reads a trace and nothing else, so it treats every kernel alike.

`costs` prices one instruction, `dependencies` finds what each must wait for, and `schedule` plays
them on the engines.
"""
