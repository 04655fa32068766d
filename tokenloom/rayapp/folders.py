"""Where sockets go."""

SHORT_TMP = "/tmp"  # whatever TMPDIR says: a socket's path may have only about 100 bytes
