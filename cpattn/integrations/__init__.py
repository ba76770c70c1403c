"""cpattn inside other training stacks. Each module imports its stack; `import cpattn` imports none."""
