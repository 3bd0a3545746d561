"""Checks whether a change to a JSON Schema is backward or forward compatible.

`constraint_parser` translates a schema of any draft to the operators in `constraints`. `solver`
searches for a value that satisfies one constraint and violates another, or proves that none
exists. `violations` attributes each such value to a single keyword, and `comparison` verifies it
with the gate's validator. `renames` warns about compatible changes that lose a property.
`schema_pair` holds the parsed schemas that all of them share.
"""
