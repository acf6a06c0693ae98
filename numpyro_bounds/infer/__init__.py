"""From a question to an answer: the model classes that apply, their hull, and intervals."""
