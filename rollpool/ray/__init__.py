"""`rp.Pool(nodes=...)`: a pool whose broker is here, and whose supervisors are Ray actors."""
