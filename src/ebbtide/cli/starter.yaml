# Try it:  ebbtide run {file} -- python your_script.py
# In the script, `distributed.Client()` finds the cluster by itself.
name: {name}

scheduler:
  type: dask
  # address: tcp://127.0.0.1:8786   # a scheduler that already runs; without it, ebbtide starts one

provider:
  type: local                       # each node is a process on this computer

node_types:                         # ebbtide launches the cheapest mix that fits the queue
  small:
    resources: {{cpu: 2, memory: 2GiB}}
    price: 0.08                     # dollars an hour; for local nodes it only steers the choice
  large:
    resources: {{cpu: 4, memory: 8GiB}}
    price: 0.19
    max: 2

limits:
  max_nodes: 4

scaling:
  target_wait: 0s                   # how long a task may queue, beyond a boot, to save money
  idle_timeout: 30s                 # how long a node stays when nothing needs it
