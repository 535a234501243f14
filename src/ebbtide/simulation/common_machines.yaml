# What `ebbtide simulate` buys from when it is given no config: EC2 on-demand list prices in us-east-1, for Linux.
# `common_machines.py` has their date.
name: common-machines
scaling: {interval: 5s}
node_types:
  c6i.large:
    {resources: {cpu: 2, memory: 4GiB}, price: 0.085, boot_time: 90s, billing: {minimum: 60s}}
  c6i.2xlarge:
    {resources: {cpu: 8, memory: 16GiB}, price: 0.34, boot_time: 90s, billing: {minimum: 60s}}
  c6i.8xlarge:
    {resources: {cpu: 32, memory: 64GiB}, price: 1.36, boot_time: 90s, billing: {minimum: 60s}}
  c6i.32xlarge:
    {resources: {cpu: 128, memory: 256GiB}, price: 5.44, boot_time: 90s, billing: {minimum: 60s}}
  m6i.large:
    {resources: {cpu: 2, memory: 8GiB}, price: 0.096, boot_time: 90s, billing: {minimum: 60s}}
  m6i.2xlarge:
    {resources: {cpu: 8, memory: 32GiB}, price: 0.384, boot_time: 90s, billing: {minimum: 60s}}
  m6i.8xlarge:
    {resources: {cpu: 32, memory: 128GiB}, price: 1.536, boot_time: 90s, billing: {minimum: 60s}}
  r6i.large:
    {resources: {cpu: 2, memory: 16GiB}, price: 0.126, boot_time: 90s, billing: {minimum: 60s}}
  r6i.2xlarge:
    {resources: {cpu: 8, memory: 64GiB}, price: 0.504, boot_time: 90s, billing: {minimum: 60s}}
  r6i.8xlarge:
    {resources: {cpu: 32, memory: 256GiB}, price: 2.016, boot_time: 90s, billing: {minimum: 60s}}
  r6i.32xlarge:
    {resources: {cpu: 128, memory: 1024GiB}, price: 8.064, boot_time: 90s, billing: {minimum: 60s}}
  x2iedn.32xlarge:
    {resources: {cpu: 128, memory: 4096GiB}, price: 26.676, boot_time: 90s, billing: {minimum: 60s}}
  g5.xlarge:
    {resources: {cpu: 4, memory: 16GiB, gpu: 1}, price: 1.006, boot_time: 90s, billing: {minimum: 60s}}
  g5.4xlarge:
    {resources: {cpu: 16, memory: 64GiB, gpu: 1}, price: 1.624, boot_time: 90s, billing: {minimum: 60s}}
  g5.12xlarge:
    {resources: {cpu: 48, memory: 192GiB, gpu: 4}, price: 5.672, boot_time: 90s, billing: {minimum: 60s}}
  g5.48xlarge:
    {resources: {cpu: 192, memory: 768GiB, gpu: 8}, price: 16.288, boot_time: 90s, billing: {minimum: 60s}}
