"""Each cloud's credentials, from its vendor's library. Import a module only when it is needed."""
