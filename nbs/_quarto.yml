project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap

website:
  repo-actions: []
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.md
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Manual
        contents: docs/*.md
      - section: Learner
        contents: learner/*.ipynb
      - section: Callbacks
        contents: callbacks/*.ipynb
      - section: Diffusion
        contents: diffusion/*.ipynb
      - section: Models
        contents: models/*.ipynb
      - section: Data
        contents: data/*.ipynb
      - section: Evaluation
        contents: evaluation/*.ipynb
      - section: Recipes
        contents: recipes/*.ipynb
      - section: Basics
        contents: /*.ipynb
      - CHANGELOG.md

metadata-files: [nbdev.yml]
