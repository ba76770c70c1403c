"""What is refused because it would come out wrong: by a model's config, by a trial call, and by a call's keywords."""
