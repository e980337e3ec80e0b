"""Amazon S3 and Google Cloud Storage. `paths` reads data there, and `stores` keeps runs there."""
