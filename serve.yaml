# serve deploy serve.yaml
#
# For the cluster of cluster.yaml, or for any Ray whose head was started with TOKENLOOM_API_KEY in
# its environment. Keep keys out of this file: Serve logs its args. docs/cluster.md has every setting.

proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: llm
    route_prefix: /
    import_path: tokenloom.rayapp:build_app
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: chat
          max_queued: 1024 # a replica's; more get a 429
          autoscaling: {min_replicas: 0, max_replicas: 4}
          drain_timeout: 300
          router: prefix
        # - model: meta-llama/Llama-3.3-70B-Instruct
        #   served_model_name: large
        #   tp: 4
        #   accelerator_type: H100
        #   autoscaling: {min_replicas: 1, max_replicas: 2}
