"""Primitives that stage a buffer in registers or shared memory."""
