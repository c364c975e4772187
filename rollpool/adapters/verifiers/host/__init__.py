"""Runs under the interpreter that has verifiers, so it imports nothing else of rollpool."""
