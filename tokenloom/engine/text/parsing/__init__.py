"""The formats of reasoning and tool calls, and the parser that splits a reply by them.

`formats.py` describes each family's format as data, and `tool_calls.py` decides which calls a
request allows. `output_parser.py` reads a reply through `cursor.py`, and `arguments.py` turns each
call's arguments into JSON, with the types that `schemas.py` finds for them.
"""
