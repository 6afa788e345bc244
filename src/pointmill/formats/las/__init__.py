"""Reading and writing LAS and LAZ.

laspy interprets headers and records, and lazrs codes them. The bytes around the records are copied,
because laspy's writer would rewrite dates and records and drop EVLRs.
"""
