"""What the callbacks for Lightning, Transformers and Keras share."""
