"""A whole model as one library. Building one and running one share only its manifest, and inputs and references."""
