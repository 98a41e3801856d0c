"""What a loop computes, and the passes that rewrite its step."""
