"""Lets MLPerf's LoadGen schedule and count a load that our own client sends."""
