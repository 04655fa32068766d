# A chat model, an embedder and a reranker behind one URL. If there is a GPU, they share it.
#
#   ray get-auth-token --generate && ray start --head
#   serve deploy examples/retrieval.yaml
#   python examples/retrieval.py

http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: retrieval
    route_prefix: /
    import_path: tokenloom.rayapp:build_app
    args:
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: chat
          gpu_fraction: 0.7
        - model: sentence-transformers/all-MiniLM-L6-v2
          served_model_name: embedder
          gpu_fraction: 0.15
        - model: cross-encoder/ms-marco-MiniLM-L6-v2
          served_model_name: reranker
          gpu_fraction: 0.15
