site_name: tiderl
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: {show_root_heading: true, show_source: false, show_bases: false}
exclude_docs: "*.py"
nav:
  - index.md
  - concepts.md
  - Tutorials: [hillstrom.md, weekly.md, inventory.md, hidden.md, learning.md, shifting.md, both.md, extending.md, studies.md]
  - Reference: [commands.md, api.md, logs.md, features.md, cautious.md, deployment.md, mdp.md, formats.md, policies.md, choosing.md]
  - Evidence: [methods.md, performance.md, papers.md, findings.md]
  - architecture.md
