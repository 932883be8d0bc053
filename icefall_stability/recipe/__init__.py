"""A speech recognition recipe in icefall's conventions, written as a user's script would be."""
