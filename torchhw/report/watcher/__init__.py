"""The inside of `watch`.

`hooks` counts the optimizer's steps and picks those to log. Around such a step, `measuring` takes norms and
samples on the device, and `readback` brings them to the host all at once. There `rates` works out the
effective learning rate, and `output` writes curves and histograms under the `names` of the parameters.
"""
