"""From a row of logits to a token: the sampler, processors, constraints and drafts."""
