"""Statistics from inside a model.

On the trainer's thread, hooks fold `outputs` and `parameters` into tensors on the device, and `probe` copies
those to the host in one go. On the bus's thread, `readings` and `first_bad` turn the copy into one rank's
part, and `recorder` turns the ranks' total into rows and alerts. Those three import no torch.
"""
