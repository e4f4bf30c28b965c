"""Many runs under one cap and one trace: workflows and maps."""
