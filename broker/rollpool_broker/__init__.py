"""The broker: a core with no I/O, and around it the socket, the journal and the spool."""
