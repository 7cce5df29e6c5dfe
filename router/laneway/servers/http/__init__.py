"""A small HTTP/1.1 server on httptools, whose replies can be written from a callback.

ASGI servers need a task to wake for each write, which doubles the cost of relaying a token. This
package owns framing, keep-alive and limits, and knows no route.
"""
