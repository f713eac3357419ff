"""Update rules on immutable state. They know no optimizer, model or backend."""
