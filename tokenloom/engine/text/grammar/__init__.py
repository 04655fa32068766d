"""The grammars that constrain a reply, in the form that llguidance compiles.

`structured_output.py` builds a request's grammar. `reply.py` lays out its reasoning, calls and
answer, `arguments.py` writes arguments that are not JSON, `json_schema.py` prepares schemas, and
`compiler.py` is the interface to llguidance. `lark.py` has the pieces of its grammar language.
"""
