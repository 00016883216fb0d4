"""Dicts that find a key by its other spelling.

Much code compares a file's keys with a model's before torch sees either, and load hooks
look keys up by name. Those lookups have to go on working when the spellings differ.
"""
