"""The GEMMs. Each public function fixes its operands' formats, and hands them to the operation of its family."""
