"""The ops: for each, its public function, its description and its planner."""
