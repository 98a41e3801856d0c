"""The subcommands of `seqjax`, which double as examples. Each has a folder with `Options` and `run`:

    options.py    what the command takes
    splits.py     its data, split for training, validation and the test
    model.py      the model, which is all that `load_model` needs
    training.py   its recipes, batches and loss
    task.py       its steps, which `driver.Task.run` takes in order

The modules beside the folders are what the tasks share.
"""
