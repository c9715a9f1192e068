collect_ignore = ["on_four_devices.py", "one_of_two_processes.py"]  # they need their own processes
