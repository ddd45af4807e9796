"""The tensor ops, one family a file: each primitive with its rules and its public function."""
