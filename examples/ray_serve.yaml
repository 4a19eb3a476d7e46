# Two replicas with one GPU each, behind Ray Serve's own proxy:
#
#   TOKENTIMING_API_KEY=secret serve run examples/ray_serve.yaml
#
# On a cluster, set the key in the environment of every node.
http_options:
  host: 127.0.0.1 # 0.0.0.0 to take requests from other machines
  port: 8000
applications:
  - name: tokentiming
    import_path: tokentiming.server.ray:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      draft: openai-community/gpt2
      engine:
        max_context: 8192
    deployments:
      - name: TokenTiming
        num_replicas: 2
        graceful_shutdown_timeout_s: 120 # for the answers that are under way
        ray_actor_options:
          num_cpus: 2 # Ray gives a replica this many threads
          num_gpus: 1 # 0 on a CPU; more for a model that needs several
