# Made-up machines and prices, for:  ebbtide plan examples/cluster.yaml --jobs examples/jobs.csv
name: example
node_types:
  compute: {resources: {cpu: 16, memory: 32GiB}, price: 0.68, spot_price: 0.27}
  general: {resources: {cpu: 8, memory: 32GiB}, price: 0.38, committed: {nodes: 4, price: 0.22}}
  highmem: {resources: {cpu: 16, memory: 128GiB}, price: 1.01, spot_price: 0.41}
  gpu: {resources: {cpu: 8, memory: 32GiB, gpu: 1}, price: 1.21, max: 4}
limits: {cost_per_hour: 40}
